//! What a refusal says, and what it gives back.
