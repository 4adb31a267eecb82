-- A later step's first delivery. What it adds is counted when the step closes.

local fence, task, nonce, lease, message = first, second, ARGV[8], ARGV[9], ARGV[10]
if fence or not task or (token and token ~= '0|queued|||') then return nil end
if not token and (buried(id, name) or buried(id, ARGV[6])) then return nil end
if call('HSETNX', SAVED, 'm:' .. name, message) == 0 then return nil end

call('ZADD', P .. 'leases', ('%d'):format(now + lease), boot)
call('SADD', P .. 'held:' .. boot, id .. SEP .. name)
local held = '0|held|' .. holder .. '|' .. nonce .. '|'
book = BOOK:format(
  token and open or open + 1, version + 1, care, grown + cost(#held), saved_grown + cost(#message))
call('HSET', KEY, 'book', book, 'updated', NOW, TOKEN, held, ROW, row)
return 1
