"""What the peers run. Each file is loaded by its own server, with this directory on the path."""
