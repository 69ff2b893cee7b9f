// Plain descriptions of the values of `basis`.

export const RECOMMENDATION_BASES = {
  history: "Personalized from this user's activity.",
  "other-domains": "Personalized from this user's activity in other domains.",
  friends: "Personalized from the people whom this user follows.",
  content: "Personalized from this user's attributes, since there is no history yet.",
  popular: "Not personalized: the items that are popular now.",
};

export const NEIGHBOR_BASES = {
  "shared-users": "Chosen by the same users as this item.",
  content: "Has attributes in common with this item.",
  embeddings: "Appeals to users with similar tastes.",
  popular: "Popular in general, with no known link to this item.",
  orders: "Often in the same order as this item.",
  sessions: "Often viewed in the same visit as this item.",
};

export const FRIEND_BASES = {
  friends: "Based on whom this user already follows.",
  history: "Based on this user's items.",
  popular: "Not personalized: the most followed people.",
};
