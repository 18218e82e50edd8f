"""What sysfs and udev's database say about the node's hardware."""
