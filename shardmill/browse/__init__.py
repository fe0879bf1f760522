"""The pages of `shardmill browse`. They show what `explore/` finds, as HTML with no script."""
