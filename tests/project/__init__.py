"""The docs, the examples, the deployment files, and the released versions."""
