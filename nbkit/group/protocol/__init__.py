"""What the owner of a group and its ranks say to each other, and how it travels."""
