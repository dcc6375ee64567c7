"""From files as people save them to a stream of records."""
