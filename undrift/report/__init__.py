"""From run folders to an answer: which method is best, by how much, and how sure that is."""
