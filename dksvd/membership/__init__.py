"""Who belongs to a federation: certificates, rosters and the folders that hold them."""
