name: natural
column: null # the column that names each row's site
