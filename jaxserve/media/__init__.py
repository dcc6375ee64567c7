"""Images, documents and sound: reading users' files, and the models that see, hear and speak."""
