from paceline import main
main()
