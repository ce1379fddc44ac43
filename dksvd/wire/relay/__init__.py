"""The relay, through which members that accept no inbound connection reach each other."""
