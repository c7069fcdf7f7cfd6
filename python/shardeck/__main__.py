"""`python -m shardeck`."""

from shardeck._inspector.command import main

raise SystemExit(main())
