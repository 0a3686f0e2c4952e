"""Files that list images: read as text, matched to the images, stacked, and asked for labels."""
