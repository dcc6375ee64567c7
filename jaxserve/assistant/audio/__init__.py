"""Speech to text and text to speech, as routes."""
