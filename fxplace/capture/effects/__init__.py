"""What the step does besides tensor ops and assignments: each is repeated on every call, or refused."""
