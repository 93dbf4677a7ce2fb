"""A cache over the recorder: a call that has been seen is put on the tape without the dispatcher or autograd."""
