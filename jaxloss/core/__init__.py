"""What every loss is built from: sums and counts, and their reduction over a mesh."""
