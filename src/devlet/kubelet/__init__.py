"""The kubelet's protocols, sockets and files, for both ends of each connection."""
