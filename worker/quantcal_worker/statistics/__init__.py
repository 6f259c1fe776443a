"""Statistics on the host: how they merge, how they are stored, and what is derived from them."""
