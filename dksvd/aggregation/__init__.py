"""From a site's contribution to the federation's sum: noise, masks, the tree and gossip."""
