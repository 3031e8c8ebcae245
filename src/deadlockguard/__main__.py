from deadlockguard.cli import main

raise SystemExit(main())
