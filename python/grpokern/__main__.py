from grpokern._cli import main

raise SystemExit(main())
