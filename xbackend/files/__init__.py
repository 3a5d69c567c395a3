"""Reading and writing files: text, TOML and JSON documents, atomic writes and digests."""
