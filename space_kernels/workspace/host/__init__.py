"""Which of a user's folders a kernel sees. None of this enters the guest."""
