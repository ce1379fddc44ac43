"""From text and images to features, by a pretrained network or by resizing. Nothing is trained."""
