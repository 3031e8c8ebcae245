"""What an agent that talks in circles is told."""

REFOCUS = (
    "You are going round in circles: the last turns repeat earlier ones and bring nothing new. "
    "Refocus on the objective. If something is missing, state an assumption and proceed."
)
