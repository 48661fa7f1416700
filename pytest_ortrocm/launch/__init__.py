"""Starting ranks under a launcher, and ending every process that they leave."""
