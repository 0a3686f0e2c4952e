"""Reading image files: folders, archives and downloads, and the copies among them."""
