"""What makes clipped gradients private: the noisy optimizer."""
