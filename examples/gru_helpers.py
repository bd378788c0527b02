def mean_square(states, x):
    real = x.any(-1)  # padding is all zeros
    return (states.square().mean(-1) * real).sum() / real.sum()
