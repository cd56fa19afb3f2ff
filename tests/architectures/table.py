CONFIRMED = 1e-5


def page(r, v):
    return ""


def unexplained(r):
    return []
