"""What makes clipped gradients private: noise, Poisson sampling and accounting."""
