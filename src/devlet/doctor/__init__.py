"""`devlet doctor`: what is wrong with a node, or why a pod has no device. Nothing here changes anything."""
