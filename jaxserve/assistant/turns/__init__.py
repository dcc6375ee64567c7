"""A response as one turn of a conversation: its prompt, its loop over tools, and where it is kept."""
