"""Keys, certificates and rosters."""
