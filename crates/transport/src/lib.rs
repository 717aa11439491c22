//! What verbs mean: queue pairs, keys and reliability, without I/O or a clock.
