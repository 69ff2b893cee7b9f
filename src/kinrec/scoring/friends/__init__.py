"""Link prediction: recommending users to follow."""

from kinrec.scoring.friends.scorer import FriendScorer, build_link_prediction_query

__all__ = ["FriendScorer", "build_link_prediction_query"]
