"""K-means whose clusters keep their numbers from one round to the next.

scikit-learn's moves an empty cluster onto a point, which would hand its model to other clients.
"""

import numpy as np

MAX_ITERATIONS = 100


def kmeans(
    points: np.ndarray, count: int, random: np.random.Generator, last: np.ndarray | None
) -> np.ndarray:
    """Return the centres, from the `last` ones or from k-means++. An empty one stays."""
    if last is None:
        from sklearn.cluster import kmeans_plusplus  # slow to import

        last = kmeans_plusplus(points, count, random_state=int(random.integers(2**32)))[0]
    centres, labels = np.array(last), None
    for _ in range(MAX_ITERATIONS):
        nearest = np.argmin([np.square(points - centre).sum(1) for centre in centres], axis=0)
        if labels is not None and (nearest == labels).all():
            break
        labels = nearest
        for cluster in np.unique(labels):
            centres[cluster] = points[labels == cluster].mean(0, dtype=np.float64)
    return centres
