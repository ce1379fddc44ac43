from dksvd_cli.main import main

raise SystemExit(main())
