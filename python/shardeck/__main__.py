"""`python -m shardeck`."""

from shardeck._cli.command import main

raise SystemExit(main())
