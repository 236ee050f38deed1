"""What the dashboard's pages show, worked out here so that they all tell one story. Only those pages read it."""
