"""Each way to batch an order, and the plan that it makes of one rank's share."""
