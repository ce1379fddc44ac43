"""What leaves a site, and the masks and noise that cover it."""
