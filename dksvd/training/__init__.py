"""The engine that runs a method at a site, whether there is one site or many."""
