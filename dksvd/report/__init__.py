"""A model and its run as one HTML page, which needs no network and no script."""
