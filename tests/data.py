import random


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)
