"""What each image format needs beyond Pillow's defaults, to be read as a viewer reads it and in known memory."""
