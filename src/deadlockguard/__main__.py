from deadlockguard._cli import main

raise SystemExit(main())
