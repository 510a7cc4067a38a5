"""What the caller's thread does at a commit, and how a call takes that back."""
