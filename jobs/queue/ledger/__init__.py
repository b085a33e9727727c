"""What we remember of released URLs and of their hosts, in our own tables."""
