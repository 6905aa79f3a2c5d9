"""Plans and schedules as HTML. Only the pages load matplotlib; a plan in a notebook does not."""
