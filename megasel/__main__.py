from megasel.cli.main import main

raise SystemExit(main())
