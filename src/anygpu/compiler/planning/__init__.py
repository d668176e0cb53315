"""Order, buffer lifetimes and donation: tasks to a Plan."""
